"""Cluster documents with scikit-learn's TfidfVectorizer and KMeans.

Usage: scikit_text.py DOCUMENTS.csv K LABELS.csv
"""

import sys

import numpy as np
import pyarrow.csv
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import TfidfVectorizer

if __name__ == "__main__":
    documents = pyarrow.csv.read_csv(sys.argv[1])["text"].to_pylist()
    features = TfidfVectorizer(stop_words="english", min_df=2).fit_transform(documents)
    labels = KMeans(int(sys.argv[2]), random_state=0).fit_predict(features)
    np.savetxt(sys.argv[3], labels, "%d", header="cluster", comments="")
