"""What a call is: the losses, a model's list of tensors, and the jobs that are handed to a back end."""
