"""What users hold, and how it is asked: question -> hits -> plan -> engine -> answer.

session.py runs those steps, which are in routing.py, planning.py and answering.py. A session reads from a pack or a
composition (pack.py), or from a library (library.py).

An attribute of a public class that starts with an underscore is hidden from users. Other modules of kvpack may use it.
"""
