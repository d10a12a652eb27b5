from prices import total

assert total([10, 20], 5) == 35
assert total([], 0) == 0
