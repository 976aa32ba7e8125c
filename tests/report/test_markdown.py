import numpy as np
from markdown_it import MarkdownIt

from tests.report.dumps import SPELT, compare, dump

GITHUBS_LIMIT = 65_536


def markdown(*args):
    return compare(*args, "--markdown", "-").stdout


def tokens(text):
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def test_the_verdict_cause_and_stages_are_not_folded(models):
    shown, _, folded = markdown(models[0], models[2]).partition("<details>")
    assert shown.startswith("### ❌ FAIL: first divergence in `blocks.1.down`")
    assert "- **where** positions 0 to 3 agree" in shown
    assert "| ❌ activations |" in shown and "| logits | 1 | 0 | 1 | 0 |" in shown
    assert "| ❌ fail | 0 | activations | `blocks.1.down:output` |" in folded


def test_several_candidates_have_a_matrix_and_a_fold_each(models):
    text = markdown(*models)
    assert "| ❌ fail | ❌ fail | - |" in text
    assert "<details><summary>✅ Trace 2" in text
    assert "<details open><summary>❌ Trace 3" in text


def test_users_text_is_only_ever_text(hostile):
    parsed = tokens(markdown(*hostile, hostile[0]))
    assert not {token.type for token in parsed} & {"html_inline", "link_open", "image", "em_open"}
    assert all(
        "details" in t.content and "img" not in t.content for t in parsed if t.type == "html_block"
    )
    assert not any("@f" in token.content for token in parsed if token.type == "text")
    texts = ["".join(child.content for child in t.children) for t in parsed if t.type == "inline"]
    assert texts.count(SPELT) == 2  # A cell of the environments' table, and one of the tensors'.
    assert f"❌ FAIL: first divergence in {SPELT}  (activations, step 0)" in texts


def test_a_huge_report_fits_a_comment(tmp_path):
    names = [f"{'é' * 900}{n}" for n in range(150)]
    paths = [dump(tmp_path, str(x), **dict.fromkeys(names, np.float32(x))) for x in (1, 2)]
    text = markdown(*paths)
    assert len(text.encode()) < GITHUBS_LIMIT
    assert "<summary>Tensors that differ (150)</summary>" in text
    assert text.count("<details") == text.count("</details>")


def test_even_very_many_candidates_fit_a_comment(tmp_path):
    paths = [dump(tmp_path, str(x), **{"é" * 900: np.float32(x)}) for x in range(16)]
    text = markdown(*paths)
    assert len(text.encode()) < GITHUBS_LIMIT
    assert text.startswith("### ❌ FAIL")
    assert "The rest does not fit here" in text
    assert text.count("<details") == text.count("</details>")
