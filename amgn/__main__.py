from amgn.cli import app

app(prog_name="amgn")
