"""Checks that a built launcher serves its chat page, and answers it: MODEL PROMPT COMMAND…"""

import json
import re
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

MODEL, PROMPT, *LAUNCHER = sys.argv[1:]


def fetch(path, body=None):
    data = body and json.dumps(body).encode()
    request = Request(url + path, data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
        return response.read().decode()


command = [*LAUNCHER, "serve", f"--model={MODEL}", "--port=0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        log = ""
        while not (found := re.search(r"a chat page at (\S+)", log)):
            line = server.stderr.readline()
            assert line, log
            log += line
        url = found[1]
        files = re.findall(r'"page/([\w.]+)"', fetch(""))
        for name in files:  # which grows by the modules that each one imports
            files += set(re.findall(r'from "\./([\w.]+)"', fetch(f"page/{name}"))) - set(files)
        assert {"style.css", "chat.js"} <= set(files), files
        chat = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0}
        text = json.loads(fetch("v1/chat/completions", chat))["choices"][0]["message"]["content"]
        assert "Paris" in fetch("page/markdown", {"text": text}), text
    finally:
        server.terminate()
assert server.returncode == 0, server.returncode
print(f"The page and its {len(files)} files are served")
