"""One layer of an autograd layer, and the windows of `OnlineRNN`, on any back end's scans."""
