"""The examples in the README, the guide and the reference run as they are written.

In the guide, each kind of code block has its own test:

- `python` and `yaml` are files, named by a comment in their first line;
- `bash` is commands, which must succeed unless they end in `# status N`;
- `text` is lines that the commands before it print, with `...` for what varies;
- `console` needs another project's packages, so its options must be ones that their tests pass.
"""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import forked_python
import pytest

import ppckpt

ROOT = Path(__file__).parents[1]
REFERENCE = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
GUIDE = sorted(ROOT.glob("docs/guide/*.md"))
CHINESE_GUIDE = sorted(ROOT.glob("docs/guide/cn/*.md"))
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def all_blocks(page):
    """Return the language and the text of each code block."""
    return CODE_BLOCK.findall(page.read_text("utf-8"))


def blocks(page, language):
    return [text for kind, text in all_blocks(page) if kind == language]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def run_command(line, folder):
    """Run one line of a `bash` block, check its exit status, and return all that it printed."""
    program, *words = shlex.split(line, comments=True)
    options = {"cwd": folder, "capture_output": True, "text": True}
    if program == "python":
        done = forked_python.run(words, **options)
    elif program == "ppckpt":
        words = [sys.executable if word == "python" else word for word in words]
        done = subprocess.run([sys.executable, "-m", "ppckpt", *words], **options)
    else:
        assert [program, words[0]] == ["rm", "-r"], f"This test cannot run {line}"
        shutil.rmtree(folder / words[1])
        return ""
    output = done.stdout + done.stderr
    expected = re.search(r"# status (\d+)$", line)
    assert done.returncode == (int(expected[1]) if expected else 0), (line, output[-3000:])
    return output


def write_files(page, folder):
    for text in blocks(page, "python") + blocks(page, "yaml"):
        name = re.match(r"# (\S+)\n", text)[1]
        (folder / name).write_text(text, "utf-8")


def is_shown(line, output):
    """Whether `output` has a line of the guide, in which `...` stands for anything."""
    pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
    return re.search(pattern, output) is not None


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in REFERENCE if blocks(p, "python")], ids=name_of)
def test_the_examples_on_a_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    run_command("python page.py", tmp_path)
    for line in "".join(blocks(page, "bash")).splitlines():
        if line.startswith("ppckpt "):
            run_command(line, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in GUIDE if blocks(p, "bash")], ids=name_of)
def test_the_guides_recipes_run_and_print_what_it_shows(page, tmp_path):
    write_files(ROOT / "docs/guide/own-loop.md", tmp_path)  # The other pages refer to its files.
    write_files(page, tmp_path)
    for language, text in all_blocks(page):
        if language == "bash":
            output = "".join(run_command(line, tmp_path) for line in text.splitlines())
        elif language == "text":
            assert [line for line in text.splitlines() if not is_shown(line, output)] == [], output


def test_the_guides_options_for_other_trainers_are_tested_with_them():
    folders = [ROOT / "tests" / name for name in ("suites", "trainers", "pretrained")]
    tests = "".join(file.read_text("utf-8") for folder in folders for file in folder.glob("*.py"))
    commands = "".join(text for page in GUIDE for text in blocks(page, "console"))
    keys = re.findall(r"(\w+)=", commands)
    own_words = " ".join(re.findall(r"ppckpt run (.*?)python", commands))
    flags = re.findall(r"--([\w-]+)", own_words)
    assert keys and flags
    assert [key for key in keys if f"{key}=" not in tests] == []
    assert [flag for flag in flags if not re.search(flag.replace("-", "[-_]"), tests)] == []


def test_the_messages_that_the_guide_explains_are_in_the_code():
    messages = []
    for file in ROOT.glob("ppckpt/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.JoinedStr):
                messages.append("".join(map(ast.unparse, node.values)))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                messages.append(node.value)
    quoted = re.findall(r"^\| `(.*?)` \|", prose(ROOT / "docs/guide/failed-resume.md"), re.M)
    assert quoted
    assert [line for line in quoted if not is_shown(line, "\n".join(messages))] == []


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", REFERENCE + GUIDE + CHINESE_GUIDE, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    pages = map(name_of, ROOT.glob("docs/*.md"))
    assert [page for page in pages if f"]({page})" not in readme] == []


def test_the_chinese_readme_has_the_commands_that_are_tested():
    english = all_blocks(ROOT / "README.md")
    assert english and all_blocks(ROOT / "README_cn.md") == english


@pytest.mark.parametrize("name", sorted({page.name for page in GUIDE + CHINESE_GUIDE}))
def test_the_chinese_guide_has_the_same_code(name):
    english, chinese = ROOT / "docs/guide" / name, ROOT / "docs/guide/cn" / name
    assert all_blocks(chinese) == all_blocks(english)
    inline_code = re.compile(r"`([^`]+)`")
    assert set(inline_code.findall(prose(chinese))) == set(inline_code.findall(prose(english)))


def test_every_public_name_is_in_the_api_page():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in ppckpt.__all__ if name not in page] == []


def test_importing_ppckpt_does_not_import_paddle():
    code = "import sys, ppckpt.cli; from ppckpt import *; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
