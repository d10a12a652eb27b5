import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espy import ToolError
from espy.toolkits import calculator


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("29^0.23", "2.169459462491557"),
        ("2*3^2", "18"),
        ("2^3^2", "512"),
        ("-2**2", "-4"),
        ("10 / 4 + 7 // 2 + 7 % 4", "8.5"),
        ("10 / 2", "5"),
        ("2^100", str(2**100)),
        ("1e3 + 1_000 + .5", "2000.5"),
        ("sqrt(16) + ln(e) + log(8, 2) + log10(100)", "10"),
        ("math.floor(PI) + round(2.567, 1)", "5.6"),
        ("max(100,200) + min([3, 4]) + mean(1, 2, 3)", "205"),
        ("10,000,000 - $8,000,000", "2000000"),
        ("sqrt(1,000,000)", "1000"),
        ("`6 \u00d7 7 \u2212 4 ÷ 2` =", "40"),
        ("15% of 80", "12"),
        ("7 % -3 + 7%4", "1"),
        ("5! + comb(5, 2) + perm(4, 2) + gcd(12, 18)", "148"),
        ("comb(10^6, 10^6 - 1)", "1000000"),
        ("1 +\n 2", "3"),
        ("0.5^(10^9)", "0"),
    ],
)
def test_it_works_out_what_models_write(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("9^9^9^9", "too large"),
        ("pow(9, 9^9)", "too large"),
        ("(2^9999) * (2^9999)", "too large"),
        ("factorial(10^9)", "too large"),
        ("comb(10^9, 10^8)", "too large"),
        ("perm(10^3000, 10^4)", "too large"),
        ("round(5, -10^9)", "too large"),
        ("1e308 * 10", "too large"),
        ("1/0", "divides by zero"),
        ("(-8)^0.5", "not a real number"),
        ("factorial(2.5)", "not a whole number"),
        ("sqrt(1, 2)", "number of arguments"),
        ("age * 2", "age is unknown"),
        ("eval(1)", "eval is unknown"),
        ("max(1,000, 5)", "without commas"),
        ("1,5 + 2", "not an expression"),
        ("2 # + 3", "not an expression"),
        ("'a' * 9", "not an expression"),
        ("(1).real", "not an expression"),
        ("[1] * 9", "not an expression"),
        ("1if 1else 2", "not an expression"),
        ("", "not an expression"),
        ("(" * 400 + "1" + ")" * 400, "Cannot work out"),
        ("1+" * 600 + "1", "limit of 1,000"),
    ],
)
def test_it_refuses_with_the_reason(expression, reason):
    with pytest.raises(ToolError, match=reason):
        calculator(expression)


NUMBERS = st.sampled_from(["0", "1", "2", "9", "-1", "0.5", "1e308", "1e-320", "9999", "10^3000", "pi"])
FUNCTIONS = st.sampled_from(
    ["pow", "comb", "perm", "round", "lcm", "log", "factorial", "exp", "mean", "floor"]
)
EXPRESSIONS = st.recursive(
    NUMBERS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%", "^"]), inner)
        | st.builds("{}({})".format, FUNCTIONS, st.lists(inner, max_size=3).map(", ".join))
    ),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(EXPRESSIONS | st.text("0129.,e_jx()[]^*/%!+- ifor\\'\0²", max_size=12) | st.text(max_size=12))
def test_any_text_gives_a_finite_number_or_a_refusal(expression):
    with suppress(ToolError):
        result = calculator(expression)
        assert len(result) < 3100
        assert result.lstrip("-").isdigit() or math.isfinite(float(result))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(-99, 99), st.integers(0, 99), st.integers(0, 9), st.integers(0, 99))
def test_powers_bind_tighter_than_products(a, b, c, d):
    assert calculator(f"{a} * {b}^{c} - {d}") == str(a * b**c - d)


@pytest.mark.parametrize(
    "expression", ["200 * 15% + 1", "80 * 25% - 3", "80*25%-3", "5 % + 1", "50% * 2", "9%"]
)
def test_a_percentage_is_never_taken_for_a_remainder(expression):
    with pytest.raises(ToolError, match="15/100"):
        calculator(expression)
