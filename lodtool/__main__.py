from lodtool.cli.main import run

run()
