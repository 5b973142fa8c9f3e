"""A server's live page. It holds no data: its script asks for `status.json` every two seconds."""

import base64
import hashlib
import re
from importlib.resources import files

PAGE = files("spectre.metrics").joinpath("page.html").read_text("utf-8")
_SCRIPT, _STYLE = (
    base64.b64encode(hashlib.sha256(re.split(f"</?{tag}>", PAGE)[1].encode()).digest()).decode()
    for tag in ("script", "style")
)
# The operator types a key into the page. So it may run only its own script, may reach only its own
# server, and may not be framed by another site.
PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'sha256-{_SCRIPT}'; style-src 'sha256-{_STYLE}'; "
        "img-src data:; connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
    ),
}
