def refusal(d,t):
    return "todo"
