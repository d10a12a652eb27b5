"""Office's equations, written on one line."""

from __future__ import annotations

import re

from espy.documents.package import Element, child, children, name_of, value_at

_FORMS = {
    "sSup": "{e}^{{{sup}}}",
    "sSub": "{e}_{{{sub}}}",
    "sSubSup": "{e}_{{{sub}}}^{{{sup}}}",
    "sPre": "_{{{sub}}}^{{{sup}}}{e}",
    "limLow": "{e}_{{{lim}}}",
    "limUpp": "{e}^{{{lim}}}",
    "f": "({num})/({den})",
    "func": "{fName} {e}",
    "bar": "bar({e})",
}


class _Arguments(dict[str, str]):
    def __missing__(self, name: str) -> str:
        return ""


def equation(element: Element) -> str:
    name = name_of(element)
    if name == "t":
        return str(element.text or "")
    if name.endswith("Pr") or name in ("del", "moveFrom"):
        return ""
    parts = [(name_of(each), equation(each)) for each in children(element)]
    arguments = _Arguments(parts)
    listed = [text for kind, text in parts if kind in ("e", "mr", "oMath")]
    settings = child(element, f"{name}Pr")

    def setting(key: str, default: str) -> str:
        value = value_at(settings, key)
        return default if value is None else value

    if name == "f" and setting("type", "") == "noBar":
        return f"{arguments['num']} over {arguments['den']}"
    if name.startswith("sS") and re.search(r"\w\s*[-+−×·/]\s*\w+$", arguments["e"]):  # noqa: RUF001
        arguments["e"] = f"({arguments['e']})"
    if name in _FORMS:
        return _FORMS[name].format_map(arguments)
    if name == "d":
        return setting("begChr", "(") + setting("sepChr", "|").join(listed) + setting("endChr", ")")
    if name == "rad":
        return f"root({arguments['deg']})({arguments['e']})" if arguments["deg"] else f"√({arguments['e']})"
    if name == "nary":
        lower = f"_{{{arguments['sub']}}}" if arguments["sub"] else ""
        upper = f"^{{{arguments['sup']}}}" if arguments["sup"] else ""
        return f"{setting('chr', '∫')}{lower}{upper} {arguments['e']}"
    if name == "acc":
        return arguments["e"] + setting("chr", "\N{COMBINING CIRCUMFLEX ACCENT}")
    if name == "mr":
        return ", ".join(listed)
    if name in ("m", "eqArr", "oMathPara"):
        return "; ".join(listed)
    return "".join(text for _, text in parts)
