<!-- What `zsvqa serve corenlp` has Maven fetch. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>zsvqa</groupId>
  <artifactId>corenlp</artifactId>
  <version>1</version>
  <properties>
    <corenlp.version>4.5.10</corenlp.version>
  </properties>
  <dependencies>
    <dependency>
      <groupId>edu.stanford.nlp</groupId>
      <artifactId>stanford-corenlp</artifactId>
      <version>${corenlp.version}</version>
    </dependency>
    <!-- The tagger and the PCFG parser. -->
    <dependency>
      <groupId>edu.stanford.nlp</groupId>
      <artifactId>stanford-corenlp</artifactId>
      <version>${corenlp.version}</version>
      <classifier>models</classifier>
    </dependency>
    <!-- The shift-reduce parser. -->
    <dependency>
      <groupId>edu.stanford.nlp</groupId>
      <artifactId>stanford-corenlp</artifactId>
      <version>${corenlp.version}</version>
      <classifier>models-english</classifier>
    </dependency>
  </dependencies>
</project>
