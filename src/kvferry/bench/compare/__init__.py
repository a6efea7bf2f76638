"""`kvferry bench --url`: is disaggregated serving faster than aggregated, on the same engines?

SGLang's engines cannot serve alone, so of them only the disaggregated mode is measured.

run     the options, and the steps of a run: the warm-up, the rounds, the files
fleet   finds the router's engines, and reads from their metrics what they have pulled
load    sends requests at Poisson arrival times, and times each token
report  TTFT, ITL, goodput and the verdict, and their table. No I/O
plot    draws the report
"""
