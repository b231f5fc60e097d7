"""`sg.TrainStep`: a program that follows a live model and its `torch.optim` optimizer."""
