"""Runs each line of standard input as Python, and answers with a line of JSON: its `result` and what it printed.

The Hub client reads its endpoint when it is imported, so the Hub tests need a process of their own.
"""

import contextlib
import io
import json
import sys
import time
import traceback

time.sleep = lambda seconds: None  # the client waits between retries
names = {}
for line in sys.stdin:
    printed, names["result"] = io.StringIO(), None
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            exec(json.loads(line), names)
        except Exception:
            names["result"] = traceback.format_exc()
    print(json.dumps([names["result"], printed.getvalue()]), flush=True)
