import java.io.*;
import java.util.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.*;
import org.apache.mahout.clustering.classify.WeightedPropertyVectorWritable;
import org.apache.mahout.clustering.iterator.ClusterWritable;
import org.apache.mahout.common.Pair;
import org.apache.mahout.common.iterator.sequencefile.*;
import org.apache.mahout.math.DenseVector;
import org.apache.mahout.math.NamedVector;
import org.apache.mahout.math.Vector;
import org.apache.mahout.math.VectorWritable;

/**
 * Converts between Mahout's SequenceFiles and raw big-endian numbers on the standard streams.
 *
 * <pre>
 * points FILE N D        reads N x D doubles, and writes vectors named by their row index
 * results DIRECTORY N    writes N ints (the labels), then K x D doubles (the centers)
 * </pre>
 */
public class Convert {
    static final Configuration CONF = new Configuration();

    public static void main(String[] args) throws IOException {
        Path path = new Path(args[1]);
        int n = Integer.parseInt(args[2]);
        if (args[0].equals("points")) {
            writePoints(path, n, Integer.parseInt(args[3]));
        } else {
            readResults(path, n);
        }
    }

    static void writePoints(Path file, int n, int d) throws IOException {
        var in = new DataInputStream(new BufferedInputStream(System.in));
        try (var writer = SequenceFile.createWriter(CONF, SequenceFile.Writer.file(file),
                SequenceFile.Writer.keyClass(IntWritable.class),
                SequenceFile.Writer.valueClass(VectorWritable.class),
                SequenceFile.Writer.compression(SequenceFile.CompressionType.NONE))) {
            double[] point = new double[d];
            for (int row = 0; row < n; row++) {
                for (int i = 0; i < d; i++) point[i] = in.readDouble();
                var vector = new NamedVector(new DenseVector(point, true), Integer.toString(row));
                writer.append(new IntWritable(row), new VectorWritable(vector));
            }
        }
    }

    static void readResults(Path directory, int n) throws IOException {
        List<Vector> centers = new ArrayList<>();
        Map<Integer, Integer> centerIndices = new HashMap<>(); // Mahout's cluster ids are not 0 to k - 1
        for (Pair<Writable, ClusterWritable> record : new SequenceFileDirIterable<Writable, ClusterWritable>(
                new Path(directory, "clusters-*-final/part-*"), PathType.GLOB, CONF)) {
            var cluster = record.getSecond().getValue();
            centerIndices.put(cluster.getId(), centers.size());
            centers.add(cluster.getCenter());
        }

        int[] labels = new int[n];
        Arrays.fill(labels, -1);
        for (var record : new SequenceFileDirIterable<IntWritable, WeightedPropertyVectorWritable>(
                new Path(directory, "clusteredPoints/part-*"), PathType.GLOB, CONF)) {
            int row = Integer.parseInt(((NamedVector) record.getSecond().getVector()).getName());
            labels[row] = centerIndices.get(record.getFirst().get());
        }

        try (var out = new DataOutputStream(new BufferedOutputStream(System.out))) {
            for (int label : labels) out.writeInt(label);
            for (Vector center : centers) {
                for (int i = 0; i < center.size(); i++) out.writeDouble(center.get(i));
            }
        }
    }
}
