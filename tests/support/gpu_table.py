"""The table with which `make test-gpu` ends."""

NATIVE = "native JAX"


class Table:
    """A pytest plugin. A test names its cell with `record_property`, as `row` and `column`, and may
    give it a `text`. A cell whose test did not pass says so instead."""

    def __init__(self):
        self.title = "The devices did not start."
        self.cells = {}

    def pytest_runtest_logreport(self, report):
        noted = dict(report.user_properties)
        if "row" not in noted or (report.passed and report.when != "call"):
            return
        text = "FAILED" if report.failed else "skipped" if report.skipped else noted.get("text")
        row = self.cells.setdefault(noted["row"], {})
        row[noted["column"]] = text or "ok"
        if NATIVE in noted:
            row[NATIVE] = noted[NATIVE]

    def pytest_unconfigure(self):
        print(f"\n{self.title}\n\n{self.format()}")

    def format(self):
        columns = list(dict.fromkeys([NATIVE, *(name for r in self.cells.values() for name in r)]))
        lines = [["Case", *columns]]
        lines += [[name, *(row.get(c, "") for c in columns)] for name, row in self.cells.items()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
