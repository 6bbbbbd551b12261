from profd.trace._diff.source_lines import match_lines

OLD = ["import x", "def train():", "    load()", "    slow(1)", "    slow(2)", "    save()"]
NEW = ["# new", "import x", "def train():", "  with y:", "    load()", "    fast()", "    save()"]


def matched(a, b, files):
    of_a, of_b = match_lines(a, b, *[lambda file: files.get(file, [])] * 2)
    return [[other for other in b if of_b[other] == of_a[where]] for where in a]


def test_a_line_is_followed_through_an_edit_and_into_a_file_of_another_name():
    a = [f"train (/job/old.py:{line})" for line in (3, 4, 5, 6)]
    b = [f"train (/job/new.py:{line})" for line in (5, 6, 7)]
    found = matched(a, b, {"/job/old.py": OLD, "/job/new.py": NEW})
    assert found == [[b[0]], [b[1]], [b[1]], [b[2]]]


def test_without_the_source_a_function_is_followed_to_the_likest_path():
    a = ["f (/main/data/util.py:3)", "g (/main/model/util.py:3)", "a scope"]
    b = ["g (/branch/model/util.py:9)", "f (/branch/data/util.py:4)", "a scope"]
    assert matched(a, b, {}) == [[b[1]], [b[0]], [b[2]]]
