"""Labelled examples and metrics: one module per task.

    scorer = scorer_for(task, Labels(names))
    examples = read_examples(DataFile(path), scorer)
    metrics = scorer.score(zip(golds, results))

Neither step needs a model: `results` have the shape that the server gives them.
"""
