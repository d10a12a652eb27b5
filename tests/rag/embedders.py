import zlib

SYNONYMS = {"kitten": "cat", "puppy": "dog"}


class Bag:
    """Counts words, and knows a few synonyms, which keyword search does not."""

    def __init__(self, name="bag", width=64):
        self.name, self.width, self.batches = name, width, []

    async def embed(self, texts):
        self.batches.append(texts)
        vectors = [[0.0] * self.width for _ in texts]
        for vector, text in zip(vectors, texts, strict=True):
            for word in text.lower().replace(".", " ").split():
                vector[zlib.crc32(SYNONYMS.get(word, word).encode()) % self.width] += 1
        return vectors
