"""`kvferry bench --trace` and `--find-split`: how much traffic, with how many prefill engines?

A split is the number of engines that prefill, and the rest decode. With none, the router sends each
request to one engine, so that is aggregated serving with the same routing. Without `--find-split`
the one split that is measured is the fleet's own.

run     the steps of a run: the checks, a warm-up, the search, the roles put back, the files
roles   changes the engines' roles through the router, and puts them back
search  which split to try next, and at which rate. No I/O
report  a trial's figures and problems, the recommendation, and their table. No I/O
plot    draws the report
"""
