"""Calls to language models. This is the only package that imports an SDK, and it does so on first use.

`catalog` lists the providers, and `model` is the public class. One call is run by `session`: it fits the
request to the model (`negotiation`), encodes it (`wires`), sends it (`exchange`) to a server (`endpoint`),
and learns from a rejection (`refusals`).
"""
