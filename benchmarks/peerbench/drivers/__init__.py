"""One module for each library. Each has these functions, and may have `vote`, as espy's does.

connect(url, model)                  Makes the client and the model. The URL has no /v1.
make_agent(model, tools)             The tools are plain async functions.
make_history(turns)                  Makes the library's own messages. It is not timed.
async run(agent, prompt, history)    Gives the final text, and leaves the history as it is.
async stream(agent, prompt)          Yields each piece of text. Empty ones are ignored.
"""
