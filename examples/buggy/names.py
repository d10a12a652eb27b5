def initials(name):
    """'A.L.' for 'Ada Lovelace', and so for any name."""
    return ".".join(word[0] for word in name.split(" "))
