"""The quick form of `make space`: this environment and one small model, in the same frame and on the same mock."""

import sys

import pytest
import rehearsal
import space_visit
from conftest import ROOT, SMOL
from hub_frame import resizer_script


def test_a_visit_to_the_space_in_the_hubs_frame(browser, tmp_path):
    if not resizer_script():
        pytest.skip("npm is needed, to fetch iframe-resizer")
    with rehearsal.space(ROOT, sys.executable, tmp_path, [SMOL], [SMOL], KVDEMO_READER="off") as app:
        space_visit.visit(browser, app, tmp_path, asking=["desktop"], suggested=False)
