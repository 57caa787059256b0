from cola_learn.cli import app

app(prog_name="cola-kernels")
