"""The command line: one thin command per stage. Rich and exit codes live only here."""
