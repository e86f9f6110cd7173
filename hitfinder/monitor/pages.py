"""Assembly of each HTML page, with its styles and scripts, into one self-contained file."""

import base64
import hashlib
from pathlib import Path

from markupsafe import Markup

__all__ = ["render_page"]

_ASSET_DIRECTORY = Path(__file__).with_name("page")
_STYLES = ("vendor/uPlot.min.css", "style.css")
_SCRIPTS = (
    "vendor/uPlot.iife.min.js",
    "common.js",
    "image.js",
    "viewer.js",
    "charts.js",
    "maps.js",
    "plots.js",
    "indexing.js",
)


def render_page(name: str, title: str, **values: str) -> bytes:
    """Return page/`name`.html as UTF-8, with its placeholders filled from `values`.

    Values are HTML-escaped unless they are Markup. The shared scripts and page/`name`.js are
    inlined as the only script that the page's content security policy allows.
    """
    licence = f"/* uPlot\n{_read_asset('vendor/uPlot.LICENSE')}*/\n"
    script = licence + "\n".join(map(_read_asset, (*_SCRIPTS, f"{name}.js")))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )
    page = Markup(_read_asset("base.html")).format(
        name=name,
        title=title,
        policy=policy,
        style=Markup("\n".join(map(_read_asset, _STYLES))),
        body=Markup(_read_asset(f"{name}.html")).format(**values),
        script=Markup(script),
    )
    return page.encode(errors="replace")  # a path need not be valid Unicode


def _read_asset(name: str) -> str:
    return (_ASSET_DIRECTORY / name).read_text(encoding="utf-8")
