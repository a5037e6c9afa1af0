from .myrtle._features import MyrtleRandomFeatures
from .whitening._transformer import ZCATransformer
