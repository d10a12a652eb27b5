"""The request and reply formats of the providers' APIs. Nothing here does any I/O."""
