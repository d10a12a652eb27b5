"""LlamaIndex's default index, for retrieval.py. It asks that process for each vector, a line at a time."""

import json

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding


class Piped(BaseEmbedding):
    def _get_text_embedding(self, text):
        print(json.dumps(text), flush=True)
        return json.loads(input())

    def _get_query_embedding(self, query):
        return self._get_text_embedding(query)

    async def _aget_query_embedding(self, query):
        return self._get_text_embedding(query)


paragraphs, questions = json.loads(input())
documents = [Document(text=text, id_=str(number)) for number, text in enumerate(paragraphs)]
retriever = VectorStoreIndex.from_documents(documents, embed_model=Piped()).as_retriever(similarity_top_k=5)
print(json.dumps([[int(each.node.ref_doc_id) for each in retriever.retrieve(text)] for text in questions]))
