"""Recording a run's steps, so that the same code can replay them."""
