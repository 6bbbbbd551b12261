"""Answers as Markdown, read back by a CommonMark parser."""

import random
import shutil

from markdown_it import MarkdownIt

from profd.plugins.builtin._markdown.document import Document, code, text
from tests.support.site import ROOT

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [
    "`",
    "```",
    "*",
    "_",
    "a_b",
    "<b>",
    "[x](y)",
    "&amp;",
    "\\",
    "\n",
    " ",
    "#",
    "-",
    "1.",
    "|",
]
PIECES += ["~~", "x", "!", "@bob", "\x1b", "    ", "===", "http://a", ">", "2)"]


def tokens(markdown):
    return [each for block in PARSER.parse(markdown) for each in (block, *(block.children or ()))]


def test_a_jobs_text_never_becomes_markup_and_none_of_it_is_lost():
    chance = random.Random(1)
    for _ in range(1500):
        given = "a" * chance.randrange(2) + "".join(chance.choices(PIECES, k=chance.randint(1, 7)))
        if not given.strip():
            continue
        document = Document(given)
        document.say(given)
        document.items([text(given), code(given)])
        document.block([given, "last"])
        found = tokens(str(document))
        opened = [each.tag for each in found if each.nesting == 1]
        assert opened == ["h2", "p", "ul", "li", "p", "li", "p"], given
        assert {e.type for e in found if not e.nesting} <= {
            "inline",
            "text",
            "code_inline",
            "fence",
        }
        assert found[-1].content.endswith("\nlast\n")
        assert not any("@" in e.content or "://" in e.content for e in found if e.type == "text")
        wanted = "".join(given.replace("\x1b", "\\x1b").replace("`", "").split())
        for inline in (each for each in found if each.type == "inline"):
            shown = "".join(each.content for each in inline.children).replace("`", "")
            assert "".join(shown.split()) == wanted, given


def written(site, *arguments):
    site.profctl(*arguments, "-o", "answer.md")
    markdown = (site.root / "answer.md").read_text()
    assert len(markdown) < 6000 and "written by profd" in markdown
    return markdown


def test_a_capture_and_a_diff_have_the_line_the_command_and_the_settings(site):
    job = site.job("paces.alone", env={"OMP_NUM_THREADS": "1"})
    answer = written(site, "trigger", "--pid", job.pid, "--pa", 30)
    assert "### Finding 1: blocking-call" in answer and "paces.py" in answer
    assert any(line[0] == ">" and "time.sleep(0.02)" in line for line in answer.split("\n") if line)
    assert all(words in answer for words in ("torch 2.", "1 intra-op thread", "Adam", "[4, 8]"))
    assert "torch 2." in written(site, "diff", "last", "last")
    assert "No lasting change" in written(site, "history", "--pid", job.pid)


def test_a_stored_post_mortem_and_history(site):
    for name in ("postmortem_store", "history_store"):
        shutil.copytree(ROOT / "tests/data" / name, site.settings.store, dirs_exist_ok=True)
    answer = written(site, "postmortem", "--job", "bert")
    assert "SIGSEGV" in answer and "Fused.backward (/srv/job/train.py:13)" in answer
    capture = site.json("postmortem", "last")["capture_id"]
    assert "SIGSEGV" in written(site, "export", capture)
    answer = written(site, "history", "run-2531465c")
    assert "### Slower since" in answer and "In `audit (/srv/job/train.py:15)`" in answer
    assert "in .md" in site.profctl("postmortem", "last", "-o", "x.html", status=2).stderr
    assert "needs one" in site.profctl("postmortem", "-o", "x.md", status=2).stderr
