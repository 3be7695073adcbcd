"""A mock that answers a trace's prompts, and counts its drafts as vLLM or SGLang does."""

import json
from http.server import BaseHTTPRequestHandler

from eaglekit.trace.format import read_trace
from tests.support.servers import listening


def counting_server(
    trace, earned, engine, *, k=3, strangers=0, root=None, version="0.32.0+cpu", change=list, info=None
):
    """`earned` holds the counts of each request."""
    answers = {
        tuple(r.prompt_ids()): (change(r.output_ids()), counts)
        for r, counts in zip(read_trace(trace).recordings, earned, strict=True)
    }
    done = []

    def metrics():
        sums = {
            "request_success": len(done) + strangers * bool(done),
            "spec_decode_num_drafts": sum(counts.drafts for counts in done),
            "spec_decode_num_draft_tokens": sum(k * counts.drafts for counts in done),
            "spec_decode_num_accepted_tokens": sum(counts.accepted for counts in done),
        }
        return "".join(f'# HELP x\nvllm:{name}_total{{engine="0"}} {1000.0 + value}\n' for name, value in sums.items())

    class Handler(BaseHTTPRequestHandler):
        def reply(self, value):
            self.send_response(200 if value else 404)
            self.end_headers()
            self.wfile.write((value if isinstance(value, str) else json.dumps(value)).encode())

        def do_GET(self):
            vllm = {
                "/version": {"version": version},
                "/v1/models": {"data": [{"id": "m", "root": root}]},
                "/metrics": metrics(),
            }
            self.reply(
                (
                    vllm
                    if engine == "vllm"
                    else {"/server_info": {"version": "1.0.1", **(info or {"speculative_num_steps": k})}}
                ).get(self.path)
            )

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tokens, counts = answers[tuple(body.get("prompt") or body["input_ids"])]
            done.append(counts)
            meta = {"spec_verify_ct": counts.drafts, "spec_num_correct_drafts": counts.accepted}
            self.reply(
                {"choices": [{"token_ids": tokens}]} if engine == "vllm" else {"output_ids": tokens, "meta_info": meta}
            )

    return listening(Handler)
