"""Calls to language models. This is the only package that imports an SDK, and it does so on first use.

`catalog` lists the providers, and `model` is the public class. One call is run by `session`: it fits the
params (`negotiation`), encodes the request (`wires`), and sends it (`exchange`) to a server (`endpoint`).
"""
