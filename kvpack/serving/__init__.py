"""An HTTP server for a folder of packs, which speaks OpenAI's chat completions protocol.

server.py starts it. A request arrives in app.py, is let in by access.py and read by protocol.py. scheduler.py queues
it, has planning.py choose what it reads, and decodes it in a batch with the others.
"""
