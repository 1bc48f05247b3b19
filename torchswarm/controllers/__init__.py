"""Controllers, which select each run's topology, move and coefficients while a swarm runs.

    actions     `Action`, the base class `Chooser`, and the controllers that need no training
    learned     `Learned`, whose actions come from a trained network, and the default controller
    inference   one decision of that network, as a step that the compiler fuses
    features    the network's inputs, by name
    summary     the statistics of a run from which the features are computed
    network     the weights of a multilayer perceptron
    sampling    the random numbers of controllers
    registry    controllers by name, and their stored form
    sizing      the default controller's swarm size and settings for a problem

`torchswarm.training` trains the networks.
"""
