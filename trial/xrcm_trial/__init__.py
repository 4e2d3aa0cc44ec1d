"""The programs xrcm-trial and xrcm-report. They need Python 3.9 and its standard library only.

The *launcher* is the process that the user starts. It starts an *agent* on each node, with srun or
a remote shell, and talks to it over the agent's standard input and output. An agent runs its node's
daemon and commands, and removes them when its input ends. Every process here has one thread.
"""
