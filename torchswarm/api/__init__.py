"""The interfaces that users call, and the checks of what they pass.

    minimize           the one-call interface
    swarm              `Swarm`, for ask and tell, and for saving and resuming
    options            `Options`, the keywords that describe a search
    keywords           the error message for an unknown keyword, such as one from SciPy
    plan               validates the options, and resolves them into a `SearchPlan`
    coefficients       the part of the plan that sets the particle swarm's coefficients
    policy_options     the part of the plan that sets the defaults of a policy search
    horizon            the part of the plan for a search whose length is unknown
    run_loop           `RunLoop`, which runs a search for every interface
    result             `Result`, and its failure messages
    outcome            why a search has stopped, and the `Status` of each run
    warm_start         the points whose values `y0` gives
    constraint_usage   keeps a search from gaining or losing its constraints
    history            `History`, and its recorder
    evaluation_table   a history as a table with a row for each evaluation
    serialization      the stored form of a swarm, and its migrations
    objective_check    compares the objective with the stored values after loading
    verification       compares a compiled objective with eager torch during a search
    cuda_comparison    compares a device's Triton kernels with eager torch on the CPU

Start with `minimize`, which calls `build_problem`, `plan_search` and then the run loop.
"""
