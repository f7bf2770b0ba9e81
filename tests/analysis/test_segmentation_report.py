import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from keras_rwnn.analysis import segmentation_report
from keras_rwnn.analysis.segmentation_metrics import MEASURES, ConfusionCounts
from keras_rwnn.analysis.segmentation_report import (
    Example,
    SegmentationReport,
    render_segmentation_report,
    select_examples,
)

MARKUP = "<script>alert(1)</script>"


def create_report(class_count=2, size=(12, 16), example_count=8):
    rng = np.random.default_rng(0)
    mask, predicted = rng.integers(2, size=(2, *size), dtype=np.uint8)
    image = rng.integers(256, size=(*size, 3), dtype=np.uint8)
    summaries = {}
    for name, prediction in {"parent1": predicted, "spdnn": mask}.items():
        counts = ConfusionCounts(class_count)
        counts.add(mask, prediction)
        summaries[name] = counts.summarize()
    results = {
        key: {name: summary[summary_key] for name, summary in summaries.items()}
        for key, summary_key in {"models": "mean", "pooled": "pooled", "classes": "classes"}.items()
    }
    training = {"parent1": {"parameters": 1234}, "spdnn": {"parameters": 5678}}
    return SegmentationReport(
        title=MARKUP,
        facts={"Data": {"source": MARKUP}},
        notes=[MARKUP],
        results=results | {"training": training, "test_images": 1, "warnings": [MARKUP]},
        class_names=[MARKUP] * class_count,
        histories={name: {"loss": [2, 1], "val_loss": [3, 2]} for name in summaries},
        image_f1=np.array([0.5, np.nan]),
        contraction=b"PNG",
        examples=[Example(MARKUP, 0.5, image, mask, predicted)] * example_count,
    )


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(segmentation_report, "encode_figure", lambda figure: "data:,")


def test_page_has_every_score_and_no_markup_of_the_user_or_external_resource():
    report = create_report(class_count=3)
    page = render_segmentation_report(report)
    assert "<script" not in page
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="(.*?)"', page))
    assert set(re.findall(r'href="#(\w+)"', page)) == set(re.findall(r'<h2 id="(\w+)"', page))
    for key, label in MEASURES.items():
        assert re.search(rf"<td>{label}\b.*{report.results['models']['parent1'][key]:.4f}", page)
    assert all(text in page for text in ("1,234", "5,678", "absent"))
    assert page.count("data:image/jpeg") == 8 * 4


@pytest.mark.usefixtures("no_figures")
def test_page_needs_no_images_parents_or_pooled_scores():
    report = create_report()
    results = {key: report.results[key] for key in ("training", "test_images")}
    results["models"] = {"spdnn": report.results["models"]["spdnn"]}
    page = render_segmentation_report(
        replace(report, results=results, examples=(), contraction=None)
    )
    assert "The pictures are left out" in page
    assert not re.search("Best parent|Pooled|data:image/jpeg", page)


@pytest.mark.usefixtures("no_figures")
def test_page_size_does_not_grow_with_the_images():
    page = render_segmentation_report(create_report(size=(100, 1600), example_count=100))
    thumbnails = re.findall(r'data:image/jpeg;base64,(.*?)"', page)
    assert len(thumbnails) == 12 * 2
    assert Image.open(io.BytesIO(base64.b64decode(thumbnails[0]))).size == (400, 25)


def test_examples_start_with_the_worst_and_end_with_the_best():
    f1 = np.append(np.linspace(1, 0, 100), np.nan)
    indices = select_examples(f1)
    assert indices[:6] == [99, 98, 97, 96, 95, 94]
    assert (len(set(indices)), indices[-1]) == (12, 0)
    assert select_examples(np.array([0.9, 0.1])) == [1, 0]


def test_empty_masks_do_not_displace_the_images_with_an_object():
    f1 = np.concatenate([np.zeros(50), np.linspace(0.2, 0.8, 20), np.ones(50)])
    has_object = (f1 > 0) & (f1 < 1)
    assert has_object[select_examples(f1, has_object)].tolist() == [False] * 3 + [True] * 9
    assert len(select_examples(f1, np.zeros(len(f1), bool))) == 6
