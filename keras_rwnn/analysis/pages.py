"""Rendering self-contained HTML pages, with figures and images embedded as data URIs."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure
from PIL import Image

from keras_rwnn.analysis.plots.style import format_percent

# The browser renders the text, so any script works. A fixed salt makes the SVG reproducible.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "keras-rwnn"}


def render_page(template_name: str, **variables: Any) -> str:
    """Render a template that extends page.html. All variables are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_rwnn.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=format_percent, thousands="{:,}".format)
    return environment.get_template(template_name).render(**variables)


@contextmanager
def use_page_style() -> Iterator[None]:
    """Create and encode figures in this block, so that the user's Matplotlib style is ignored."""
    with matplotlib.style.context(["default", _SVG_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def encode_figure(figure: Figure) -> str:
    """Return `figure` as the data URI of an SVG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return format_data_uri("image/svg+xml", buffer.getvalue())


def encode_image(image: Image.Image, image_format: str, **options: Any) -> str:
    """Return `image` as a data URI. `options` are those of Pillow's encoder for `image_format`."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return format_data_uri(f"image/{image_format.lower()}", buffer.getvalue())


def format_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
