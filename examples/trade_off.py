"""Maximize accuracy and minimize the parameter count in one search, and print the Pareto front.

The search space and the training function are those of own_model.py.
"""

from own_model import space, train_model

from divnas_tune import Search

search = Search(
    space,
    mode=("max", "min"),  # The direction of each objective: accuracy, then the parameter count.
    known=(None, space.params),  # The parameter count is computed without training.
    steps=(5, 40),  # The batches of a short and of a full training.
    budget=10,  # The total compute, in full trainings.
)
while not search.finished:
    job = search.ask()
    accuracy = train_model(space.build(job.cell), job.steps)
    search.tell(job, (accuracy, None))  # The search fills in the known objective.

for result in search.front:
    accuracy, parameter_count = result.values
    print(f"accuracy {accuracy:.3f} with {parameter_count:,.0f} parameters: {result.cell}")
print("Best:", search.best.cell, search.best.value)
