"""`kvferry bench --url`: is disaggregated serving faster than aggregated, on the same engines?

SGLang's engines cannot serve alone, so of them only the disaggregated mode is measured.

options   the options. `sizing` uses this module and the next four too
fleet     finds the router's engines, and reads from their metrics what they have pulled
workload  what a trial sends: random prompts, or a stretch of a trace
load      sends requests at their arrival times, and times each token
trial     one workload at one rate, with the engines' counters
run       the steps of a run: the warm-up, the rounds, the files
report    TTFT, ITL, goodput and the verdict, and their table. No I/O
plot      draws the report
"""
