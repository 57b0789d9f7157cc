import re

import pytest

from tests.support.process import ROOT
from tests.support.training import keras, requires_keras3


def test_links_between_pages_resolve():
    broken_links = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@requires_keras3
@pytest.mark.slow
def test_api_reference_examples_run(working_directory):
    code_blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    try:
        exec("\n".join(code_blocks), {"__name__": "__main__"})
    finally:
        keras.distribution.set_distribution(None)
    assert {"run.png", "model.keras", "loop"} <= {path.name for path in working_directory.iterdir()}
