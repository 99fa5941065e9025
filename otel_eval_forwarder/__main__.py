from otel_eval_forwarder.cli import main

main()
