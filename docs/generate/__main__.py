from docs.generate import DOCS, PAGES, render

for name in PAGES:
    (DOCS / name).write_text(render(name), encoding="utf-8")
