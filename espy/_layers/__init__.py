"""The policies of a model call, each a layer. `order.py` lists them."""
