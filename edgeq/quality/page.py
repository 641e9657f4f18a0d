"""A report as one HTML file, with no scripts and nothing to fetch."""

from html import escape

_STYLE = """
:root { color-scheme: light dark; --bar: #4c78a8; --bad: #d1495b; --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.6em 0 0 }
h2 small { font-weight: normal; opacity: .7; margin-left: .5em }
table { border-collapse: collapse; width: 100%; margin-top: 1.5em; font-size: 13px }
th, td { text-align: right; padding: .3em .6em; border-bottom: 1px solid var(--rule) }
td { white-space: nowrap; font-variant-numeric: tabular-nums }
:is(th, td):first-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
"""


def document(title: str, style: str, body: str) -> str:
    """`title` is text, and `body` is HTML."""
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}{style}</style>\n"
        f"<h1>{escape(title)}</h1>{body}</html>\n"
    )
