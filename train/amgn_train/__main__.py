from amgn_train.cli import app

app(prog_name="amgn-train")
