"""The paper's experiments, run again by `resnet study`.

`experiments.py` defines each study, and `request.py` checks what was asked for. `running.py` trains
its networks, `measuring.py` takes their figures, `claims.py` judges the paper's claims by those,
and `concluding.py` writes the result.
"""
