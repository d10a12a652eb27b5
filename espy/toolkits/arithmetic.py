"""The calculator: arithmetic on a syntax tree, with no `eval` and a bound on every number."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from espy import ToolError, tool
from espy.toolkits.limits import shorten

MAX_LENGTH = 1000
MAX_BITS = 10_000  # About 3,000 digits.


def _power(base: float, exponent: float) -> Any:
    if abs(base) > 1 and exponent > MAX_BITS / math.log2(abs(base)):
        raise OverflowError
    return base**exponent


def _counting(function: Callable[..., int]) -> Callable[..., int]:
    """Guard a function of whole numbers whose work grows with its last argument."""

    def count(*numbers: float) -> int:
        whole = [_whole(number) for number in numbers]
        steps = min(whole[1], whole[0] - whole[1]) if function is math.comb and len(whole) == 2 else whole[-1]
        if steps * max(whole[0].bit_length(), 1) > 20 * MAX_BITS:
            raise OverflowError
        return function(*whole)

    return count


def _whole(number: float) -> int:
    if number != int(number):
        raise ValueError(f"{number} is not a whole number")
    return int(number)


def _round(number: float, digits: float = 0) -> float:
    if abs(digits) > MAX_BITS:  # Rounding an int computes 10 ** -digits.
        raise OverflowError
    return round(number, _whole(digits))


_FROM_MATH = (
    "sqrt cbrt exp log log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh "
    "degrees radians floor ceil trunc hypot"
)
_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    **{name: _counting(getattr(math, name)) for name in ("factorial", "comb", "perm")},
    "gcd": lambda *numbers: math.gcd(*map(_whole, numbers)),
    "lcm": lambda *numbers: math.lcm(*map(_whole, numbers)),
    "ln": math.log,
    "abs": abs,
    "pow": _power,
    "round": _round,
    "min": lambda *numbers: min(numbers),
    "max": lambda *numbers: max(numbers),
    "sum": lambda *numbers: sum(numbers),
    "mean": lambda *numbers: sum(numbers) / len(numbers),
}
_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
# `^` is replaced in the text: as an operator it would keep the low precedence of XOR.
_SYMBOLS = str.maketrans(
    {"^": "**", "\u00d7": "*", "·": "*", "÷": "/", "\u2212": "-", "π": "pi", "²": "**2", "³": "**3", "$": ""}
)
_NUMBER = r"(?<![\w.])(?>(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)"
_TAKES_SEVERAL = r"\b(log|atan2|hypot|comb|perm|gcd|lcm|pow|round|min|max|sum|mean)\b"
_HELP = "Write only numbers, + - * / // % ^, brackets and functions, such as 2 * sqrt(3.5) ^ 2."


@tool(name="Calculator", repeatable=True)
def calculator(expression: str) -> str:
    """Work out a maths expression. Knows + - * / % ^, pi, e, sqrt, log, exp, sin, round and the like.

    Args:
        expression: Numbers, operators and functions only, such as `29^0.23` or `sqrt(2) * (3 + 4)`.
    """
    if len(expression) > MAX_LENGTH:
        raise ToolError(f"The expression is over the limit of {MAX_LENGTH:,} characters. Split it up.")
    try:
        value = _evaluate(ast.parse(_as_python(expression), mode="eval").body)
    except SyntaxError:
        problem = f"it is not an expression. {_HELP}"
    except (RecursionError, MemoryError):
        problem = "it is nested too deeply. Split it up."
    except ZeroDivisionError:
        problem = "it divides by zero."
    except OverflowError:
        problem = "a number in it is too large (the limit is about 3,000 digits, or 1e308 with decimals)."
    except (TypeError, IndexError):
        problem = "a function has the wrong number of arguments."
    except ValueError as error:
        problem = f"{error}."
    else:
        return str(int(value) if abs(value) < 2**53 and value == int(value) else value)
    raise ToolError(f"Cannot work out {shorten(expression, 100)!r}: {problem}")


def _as_python(expression: str) -> str:
    """Rewrite the ways in which people and models write sums."""
    text = " ".join(expression.lower().translate(_SYMBOLS).split()).strip("`'\"=? ")
    text = re.sub(r"\b(math|numpy|np)\.", "", text)
    if not re.search(_TAKES_SEVERAL, text):
        text = re.sub(r"(?<![\w.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])", lambda n: n[0].replace(",", ""), text)
    elif re.search(r"\d,0\d\d", text):
        raise ValueError("a comma separates arguments here, so write numbers without commas")
    text = re.sub(rf"({_NUMBER}) ?% of ", r"(\1/100)*", text)
    if re.search(r"% ?(\+|- |[*/)]|$)|\S% ?-", text):  # Or 15% + 1 would be a remainder.
        raise ValueError("% gives a remainder, so write a percentage as 15/100, or as 15% of 200")
    text = re.sub(rf"({_NUMBER})!(?![!=])", r"factorial(\1)", text)
    # Python only warns of some of these, such as `1if`, and reads `#` as a comment.
    if re.search(rf"{_NUMBER}[a-z]|[^a-z0-9_ .,()\[\]*/%+-]", text):
        raise SyntaxError
    return text


def _evaluate(node: ast.expr) -> float:
    value: Any
    match node:
        case ast.Constant(value=int() | float() as number):
            value = number
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(func=ast.Name(id=name), args=[ast.List(elts=args)] | args, keywords=[]) if (
            name in _FUNCTIONS
        ):
            value = _FUNCTIONS[name](*map(_evaluate, args))
        case ast.Name(id=name) | ast.Call(func=ast.Name(id=name)) if name not in _FUNCTIONS | _CONSTANTS:
            raise ValueError(f"{name} is unknown. Use numbers, or {', '.join([*_CONSTANTS, *_FUNCTIONS])}")
        case _:
            raise SyntaxError
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    if value.bit_length() > MAX_BITS if isinstance(value, int) else not math.isfinite(value):
        raise OverflowError
    return value  # type: ignore[no-any-return]
