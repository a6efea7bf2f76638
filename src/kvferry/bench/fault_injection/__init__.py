"""`kvferry bench --chaos`: inject faults into a real local fleet under load, and check each answer.

run       the steps of a run, from the checks to the report
plan      the options and the seeded fault schedule
engines   all that differs between vLLM and SGLang: flags, settings, and what can be expected
workload  the seeded requests. No I/O
fleet     starts the engines, their proxies and the router
metrics   what an engine counts of its transfers and its KV cache. No I/O
load      keeps a fixed number of requests in flight, and checks each answer
answers   parses an answer, and compares it with the reference engine's. No I/O
injector  injects the faults, one after another
proxy     sits in front of a sender, to cut or corrupt a KV transfer, or to cut the link
report    the figures and the verdict, and their table. No I/O

This package is not named `chaos`, because `kvferry.bench.chaos` is a public function. It would
shadow the package in `import kvferry.bench.chaos.fleet as fleet` and in `mock.patch` targets.
"""
