def total(prices, postage):
    """The sum of the prices, plus the postage."""
    return sum(prices) - postage
