"""`--capture`: writes a server's inputs and results as JSON Lines.

`recorder.py` chooses the inputs, `records.py` makes their lines, `writer.py` hands those to a
thread, and `folder.py` keeps the files within their size. `berth.files.captured` reads them.
"""
