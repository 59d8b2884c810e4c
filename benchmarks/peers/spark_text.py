"""Cluster documents with Spark MLlib's L2-normalized TF-IDF and KMeans.

Usage: spark_text.py DOCUMENTS.csv K LABELS.csv
"""

import os
import sys
from pathlib import Path

from pyspark.ml import Pipeline
from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import IDF, CountVectorizer, Normalizer, RegexTokenizer, StopWordsRemover
from pyspark.sql import SparkSession

if __name__ == "__main__":
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.driver.memory": "8g"}
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    documents = spark.read.csv(sys.argv[1], header=True, escape='"').fillna("")
    stages = [
        RegexTokenizer(inputCol="text", outputCol="words", pattern=r"\W+", minTokenLength=2),
        StopWordsRemover(inputCol="words", outputCol="terms"),
        CountVectorizer(inputCol="terms", outputCol="counts", minDF=2),
        IDF(inputCol="counts", outputCol="weights"),
        Normalizer(inputCol="weights", outputCol="features"),
    ]
    features = Pipeline(stages=stages).fit(documents).transform(documents).select("features").cache()
    predictions = KMeans(k=int(sys.argv[2]), seed=0).fit(features).transform(features)
    Path(sys.argv[3]).write_text(
        "cluster\n" + "".join(f"{row[0]}\n" for row in predictions.select("prediction").collect())
    )
